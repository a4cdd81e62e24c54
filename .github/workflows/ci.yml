name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      PIP_NO_CACHE_DIR: 1  # a second copy of every download would take several gigabytes
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room, since a runner promises only 14 GB
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - name: Install a software GPU
        run: sudo apt-get update && sudo apt-get install -y mesa-vulkan-drivers libvulkan1
      - run: bash .ci/run
      - if: always()
        run: cat out/summary.md >> "$GITHUB_STEP_SUMMARY" || true
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: results
          path: out
