"""Keeping one load's settings from the next, on a SessionOptions that is used for several.

The runtime can neither copy a SessionOptions nor take anything off one.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ortkit import runtime
from ortkit.compat.providers import Listed
from ortkit.errors import OptionsError
from ortkit.model.external import WEIGHTS_FOLDER
from ortkit.rewrite import cache
from ortkit.session import loading
from ortkit.session.piece import PieceLoad
from ortkit.session.plan import LoadPlan
from ortkit.session.settings import put_entries

_ATTACHED = "ortkit.attached"  # the runtime ignores a key that it does not know


def for_this_model(plan: LoadPlan) -> list[str]:
    """The keys of the config entries that would be wrong for another model."""
    keys = [WEIGHTS_FOLDER] if WEIGHTS_FOLDER in plan.entries else []
    for link in plan.links:
        if link.provider.configures_each_model:
            keys += link.config.entries
    return [key for key in keys if key not in plan.options.runtime_config]


def clear_entries(settings: Any, keys: Iterable[str]) -> None:
    put_entries(settings, dict.fromkeys(keys, ""))


def attach_once(plan: LoadPlan, piece: PieceLoad, settings: Any) -> Listed:
    """The providers to ask for by name. The runtime refuses one that is attached a second time."""
    if not any(link.provider.attaches_itself for link in plan.links):
        return dict(loading.attach(plan, piece, settings) or ())
    wanted = cache.key(
        [(link.device.name, dict(link.config.provider_options)) for link in plan.links]
    )
    attached = runtime.config_entry(settings, _ATTACHED)
    if attached is None:
        loading.attach(plan, piece, settings)
        is_reusable = not any(link.provider.attaches_each_model for link in plan.links)
        put_entries(settings, {_ATTACHED: wanted if is_reusable else "for one model"})
    elif attached != wanted:
        raise OptionsError(
            f"The options ask for {plan.device.name!r}, and an earlier session has put other "
            "provider settings on these sess_options. Give each session a new SessionOptions."
        )
    return {}
