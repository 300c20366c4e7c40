"""The outcome of `diagnose`."""

import textwrap
from dataclasses import dataclass
from typing import final

UNCHECKED = "global_variables_unchecked"


@final
@dataclass(frozen=True, repr=False)
class Report:
    """What `AmortizedApproximation.diagnose` found. Print it, or leave it last in a cell.

    Attributes
    ----------
    warnings : dict
        From "not_converged", "collapsed", "overfitted", "global_variables", "unreliable_evidence"
        and "skipped_steps", for those that apply, to what was seen and what to try.
    notes : dict
        The same for the checks that passed or could not be made.
    """

    warnings: dict[str, str]
    notes: dict[str, str]

    def __repr__(self) -> str:
        marked = [("! ", text) for text in self.warnings.values()]
        marked += [("- ", text) for text in self.notes.values()]
        count = len(self.warnings)
        title = {0: "No warnings.", 1: "1 warning."}.get(count, f"{count} warnings.")
        if UNCHECKED in self.notes:
            title += " The global variables could not be checked."
        return "\n".join(
            [title]
            + [textwrap.fill(x, 88, initial_indent=m, subsequent_indent="  ") for m, x in marked]
        )
