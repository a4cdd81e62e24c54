"""Runs the ``reproduce.py`` in the working folder, and records in another folder how far it came and what it got."""

import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import fault_of


def main(folder: Path) -> None:
    outcome: dict[str, Any] = {}

    def record(**facts: Any) -> None:
        outcome.update(facts)
        (folder / "outcome.json").write_text(json.dumps(outcome))

    def announce(text: str) -> None:
        record(stage=text.removeprefix("stage: "))

    script = Path("reproduce.py").absolute()
    sys.argv = [script.name]
    sys.path.insert(0, os.getcwd())
    names: dict[str, Any] = {"__name__": "__main__", "__file__": str(script), "print": announce}
    try:
        exec(compile(script.read_text(), script, "exec"), names)  # we have just written it
    except (Exception, SystemExit) as error:
        traceback.print_exc(file=sys.stdout)
        if outcome.get("stage") != "compare":
            record(fault=vars(fault_of(error)))
            return
        for index, arrays in enumerate(names["actual"]):
            np.savez(folder / f"{index}.npz", *arrays)
        record(differs=True)
    else:
        print("no failure")
        record(stage="none")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
