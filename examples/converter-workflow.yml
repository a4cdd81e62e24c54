# A GitHub workflow for a converter's repository. Copy it into .github/workflows/, set the repository variable
# CONVERTER_TESTS to the OWNER/NAME of your copy of converter-tests, and set CONVERTER_TESTS_TARGET below.
name: Model zoo

on:
  pull_request:
  push:
    branches: [main]
  schedule:
    - cron: "0 2 * * *"

permissions:
  contents: read

env:
  CONVERTER_TESTS_TARGET: ci/target.py:MyConverter  # your Target class, or a built-in target such as tinynn
  CONVERTER_TESTS_JOBS: 4  # CI mode would otherwise use one core
  PIP_NO_CACHE_DIR: 1

jobs:
  families:  # it also runs each night, since GitHub drops a cache that goes unused for a week
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - &converter
        uses: actions/checkout@v4
      - &suite
        uses: actions/checkout@v4
        with:
          repository: ${{ vars.CONVERTER_TESTS }}
          ref: main  # name a commit, or a change in the suite may look like one in your converter
          path: .converter-tests
      - &python
        uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - &install
        name: Install the suite, and then your converter over any released one
        run: |
          sudo rm -rf /usr/share/dotnet /usr/local/lib/android  # the installation needs the room
          pip install "./.converter-tests[onnx]"
          pip install .
      - name: Fetch the main branch's results
        uses: actions/cache/restore@v4
        with:
          path: out/main/results.json
          key: families-${{ github.event.pull_request.base.sha || github.sha }}-
          restore-keys: families-
      - name: Run the families
        run: converter-tests run torchvision/families 'custom/*' --out out/new || [ $? = 1 ]  # the next step judges
      - name: Fail on what the main branch does not already get wrong
        shell: bash  # with pipefail
        run: |
          cat out/new/summary.md >> "$GITHUB_STEP_SUMMARY"
          if [ -f out/main/results.json ]; then
            converter-tests diff out/main out/new | sed 's/^/    /; 1s/^/\nAgainst the main branch:\n\n/' | tee -a "$GITHUB_STEP_SUMMARY"
          else
            converter-tests report out/new
          fi
      - name: Keep the main branch red until each failure is fixed or blacklisted
        if: github.event_name != 'pull_request'
        run: converter-tests report out/new
      - if: ${{ !cancelled() && github.event_name != 'pull_request' }}
        id: baseline
        run: mkdir -p out/main && cp out/new/results.json out/main/
      - if: ${{ !cancelled() && steps.baseline.outcome == 'success' }}
        uses: actions/cache/save@v4
        with:
          path: out/main/results.json
          key: families-${{ github.sha }}-${{ github.run_id }}
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: families
          # Not the whole folder: report.html, report-pictures/, kept/ and the cases' files hold inputs and weights.
          # `converter-tests report` makes the page again from results.json.
          path: |
            out/new/results.json
            out/new/junit.xml
            out/new/**/log.txt

  shard:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4, 5, 6, 7, 8]
    steps:
      - *converter
      - *suite
      - *python
      - *install
      - run: converter-tests run --shard ${{ matrix.shard }}/8 --out out/shard
      - name: Fail on blacklist entries that are no longer true
        if: ${{ !cancelled() }}
        run: converter-tests run --audit-blacklist --shard ${{ matrix.shard }}/8 --out out/audit
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: shard-${{ matrix.shard }}
          path: |
            out/shard/results.json
            out/shard/**/log.txt

  zoo:
    if: ${{ !cancelled() && github.event_name == 'schedule' }}
    needs: shard
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - *converter
      - *suite
      - *python
      - *install
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-*
          path: out
      - name: Merge the shards, and fail if one is missing
        run: converter-tests report out/shard-* --out out/all
      - if: ${{ !cancelled() }}
        run: cat out/all/summary.md >> "$GITHUB_STEP_SUMMARY"
