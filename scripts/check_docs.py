"""Runs every command of the README and of the guide, as a reader would type them in a clone. It takes about 10 minutes.

    .venv/bin/python scripts/check_docs.py [PAGE...]

A command must exit with 0, or with 1 if its comment starts with "fails". `scripts/test` is left out.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGES = ("README.md", "docs/guide.md")


def as_script(page: Path) -> str:
    lines = []
    for language, block in re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", page.read_text()):
        if language == "python":
            lines.append(f"python - <<'END' || exit 1\n{block}END")
            continue
        for command in block.replace("\\\n", " ").splitlines():
            if not command.startswith("scripts/test"):
                status = int(bool(re.search(r"  # fails\b", command)))
                lines.append(f"cat <<'END'\n\n$ {command}\nEND\n{command}\n[ $? = {status} ] || exit 1")
    return "\n".join(lines)


def main(pages: list[str]) -> int:
    shutil.rmtree(ROOT / "out" / "tour", ignore_errors=True)
    failed = [page for page in pages if subprocess.run(["bash", "-c", as_script(ROOT / page)], cwd=ROOT).returncode]
    print(f"\nthe last command of {' and of '.join(failed)} did not end as shown" if failed else "\nall ended as shown")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(PAGES)))
