"""popseg check-method"""

import json
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument

from orchestrator.commands.exit_status import exit_with_message, translate_errors
from orchestrator.commands.options import Assignments


def check_method(
    method: Annotated[str, Argument(metavar="FILE.py|NAME", help="A method, as for --methods.")],
    assignments: Assignments = None,
) -> None:
    """Run the contract tests of the built-in methods on a method of your own."""
    failure_count = 0
    with translate_errors():
        from orchestrator.workflows.contract import CONTRACT_CHECKS, ContractError

        for check in CONTRACT_CHECKS:
            with tempfile.TemporaryDirectory() as directory:
                try:
                    check(Path(directory), [*(assignments or ()), f"methods={json.dumps([method])}"])
                except ContractError as error:
                    failure_count += 1
                    print(f"FAILED  {check.__doc__}\n        Cause: {error}")
                else:
                    print(f"passed  {check.__doc__}")
    if failure_count:
        exit_with_message(f"{failure_count} of {len(CONTRACT_CHECKS)} checks failed.", 1)
