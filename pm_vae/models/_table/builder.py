"""`tabular_vae`, and the model that it declares."""

import logging
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

import pandas as pd
import pymc as pm

from pm_vae import guides
from pm_vae._base import limits
from pm_vae._base.types import TableLike
from pm_vae._base.validate import quoted
from pm_vae._data.arrow import ArrowFrame, opened
from pm_vae._variational.objectives import IWAE
from pm_vae._variational.preferences import Preferences, prefer
from pm_vae.distributions import DiagonalNormalMixture
from pm_vae.models._columns import layer_sizes
from pm_vae.models._rebuild import build, declarer
from pm_vae.models._table import encoder
from pm_vae.models._table.cells import Cells, held
from pm_vae.models._table.columns import Bounds, Column, describe_columns, name_of, values_of
from pm_vae.models._table.decoder import Decoder, blocks_of, observe_levels, observe_numbers
from pm_vae.models._table.kinds import kinds_in, table_of
from pm_vae.models._table.linked import Linked
from pm_vae.models._table.links import Links, links_in
from pm_vae.models._table.prior import Mixture
from pm_vae.models._table.start import Start, starts_of

_log = logging.getLogger("pymc")

# The linear path trains slowly from its good start, but must move as far as a resampling would.
_HASTE = 4.0

Label = TypeVar("Label", bound=Hashable)


def _weighted(steps: int) -> IWAE:
    return IWAE(10)


@declarer
def _table_vae(
    frame: pd.DataFrame | ArrowFrame,
    latent: int,
    hidden: list[int],
    columns: list[Column],
    links: Links,
    starts: dict[str, Start],
    frame_levels: Mapping[str, list[Hashable] | None],
    is_latent_chosen: bool,
) -> None:
    """The last two options are for rebuilding it, and for a later fit that starts from it."""
    blocks = blocks_of(columns, links)
    data = {block: held(frame, block) for block in blocks}
    pm.modelcontext(None).add_coord("latent", range(latent))
    decoder = Decoder(blocks, starts, latent, hidden)
    prior = Mixture.declared(latent)
    z = DiagonalNormalMixture("z", *prior, dims=("row", "latent"))
    output, cells = decoder(z), Cells(decoder, data)
    linked = Linked(decoder, links, cells)
    for block in (block for block in blocks if not linked.has(block)):
        if block.has_numbers:
            observe_numbers(block, decoder.scores(block, output), decoder.line(block), data[block])
        else:
            logits = decoder.intercepts(block) + decoder.tilts(block, output)
            observe_levels(block, logits, data[block])
    linked.declare(output)
    guides.set_default(z, encoder.posterior(prior, decoder, cells, linked))
    prefer(Preferences(_weighted, may_rotate=False, haste=_HASTE))


def tabular_vae(
    frame: TableLike,
    latent: int | None = None,
    *,
    likelihoods: Mapping[Label, str] | None = None,
    bounds: Mapping[Label, Bounds] | None = None,
    hidden: Sequence[int] = (128,),
) -> pm.Model:
    """An autoencoder for a table as it is, with a likelihood for each column.

    It logs its choices, which `column_likelihoods` also returns. Columns of one kind share a
    variable, named for the kind. New rows are passed as a frame. By default it is trained with
    ``IWAE(10)``, which suits imputation.

    Parameters
    ----------
    frame : DataFrame
        Of pandas, polars or Arrow, with any cells missing.
    latent : int, optional
        The number of dimensions of ``z``. By default, four more than a factor analysis finds, from
        10 to 40.
    likelihoods : dict, optional
        From columns to their kind, in place of the choice from dtype and values: "real",
        "positive", "count", "time", "boolean", "category" or "ordered". The first four learn the
        shape of their column, with its modes and spikes, and differ in the values that they accept.
    bounds : dict, optional
        From columns to the least and the greatest value that may be drawn, with None for an open
        end. By default, draws stay within the values that a column has.
    hidden : sequence of int
        The decoder's layers, beside its linear path.

    Raises
    ------
    ValueError
        For a column of identifiers or free text, or a table with the wrong header.

    Warns
    -----
    UserWarning
        For a column that looks misread, such as numbers with "-" or -999 for missing cells, unless
        it is a Categorical or is named in `likelihoods`.

    Examples
    --------
    >>> approx = pv.fit(model=pv.models.tabular_vae(survey, bounds={"percent": (0, 100)}))
    >>> filled = approx.impute(as_frame=True)
    """
    frame, chosen = opened(frame), dict[Hashable, str]((likelihoods or {}).items())
    table, size = table_of(frame), None if latent is None else limits.size("latent", latent)
    if size:
        # Each row's q has a covariance.
        limits.require_room_for("z", (size, size))
    ends = dict[Hashable, Bounds]((bounds or {}).items())
    columns = describe_columns(table, kinds_in(table, chosen), chosen, ends)
    values = {name_of(x): values_of(x, given) for x, (_, given) in zip(columns, table.items())}
    links = links_in(columns, values)
    starts, size = starts_of(columns, values, links, size)
    model = build(
        _table_vae,
        {"frame": frame if isinstance(frame, ArrowFrame) else table},
        latent=size,
        hidden=layer_sizes("hidden", hidden),
        columns=columns,
        links=links,
        starts=starts,
        frame_levels={name_of(column): column["levels"] for column in columns},
        is_latent_chosen=latent is not None,
    )
    for block in blocks_of(columns, links):
        _log.info(f"{block.name}: {quoted([column['label'] for column in block.columns], 40)}")
    for parent, children in links.items():
        _log.info(f"{parent!r} largely fixes {quoted(children, 40)}.")
    return model
