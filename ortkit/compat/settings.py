"""Keeping one load's settings from the next, where a caller gives one SessionOptions to several.

Each load works on a copy. A copy lacks providers and custom operators, so a SessionOptions that has
those is used itself. Little can be taken off it again, so it then serves only one set of Options.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ortkit import runtime
from ortkit._util.machine import usable_cores
from ortkit.compat.providers import Listed
from ortkit.errors import OptionsError
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.rewrite import cache
from ortkit.session.hook_context import HookContext, weights_entry
from ortkit.session.plan import LoadPlan
from ortkit.session.settings import attach, put_entries

# The runtime ignores a key that it does not know.
_ATTACHED, _APPLIED = "ortkit.attached", "ortkit.options"
_LOG_FATAL_ONLY = 4


class GivenSettings:
    """The source of the SessionOptions for each attempt to open one session."""

    def __init__(self, given: Any, options: Options | None) -> None:
        self.original, self._options = given, options
        self._copies = True

    def new(self) -> Any:
        if self.original is None:
            settings = runtime.load().SessionOptions()
        else:
            self._check_unspoiled()
            settings = (self._copies and runtime.copy_settings(self.original)) or self.original
            self._copies = settings is not self.original
            if self._options and not self._copies:
                put_entries(settings, {_APPLIED: self._fingerprint()})
        settings.intra_op_num_threads = settings.intra_op_num_threads or usable_cores()
        return settings

    def stop_copying_after(self, error: Exception) -> bool:
        """Whether the load should be tried again, as a copy may have lacked an operator."""
        from ortkit.model.diagnosis import lacks_operator

        retries = self.original is not None and self._copies and lacks_operator(error)
        self._copies &= not retries
        return retries

    def _check_unspoiled(self) -> None:
        if runtime.config_entry(self.original, _APPLIED) not in (None, self._fingerprint()):
            raise OptionsError(
                "An earlier session has put other Options on these sess_options, which cannot be "
                "copied as they hold providers or custom operators. Give each session a new "
                "SessionOptions."
            )

    def _fingerprint(self) -> str:
        return cache.key(self._options and vars(self._options))


def for_this_model(plan: LoadPlan) -> list[str]:
    """The keys of the config entries that would be wrong for another model."""
    keys = list(weights_entry(plan.source))
    for link in plan.links:
        if link.provider.configures_each_model:
            keys += link.config.entries
    return [key for key in keys if key not in plan.options.runtime_config]


def clear_entries(settings: Any, keys: Iterable[str]) -> None:
    put_entries(settings, dict.fromkeys(keys, ""))


def attach_once(plan: LoadPlan, context: HookContext, settings: Any) -> Listed:
    """The providers to ask for by name. The runtime refuses one that is attached a second time."""
    if not any(link.provider.attaches_itself for link in plan.links):
        return dict(attach(plan, context, settings) or ())
    wanted = cache.key(
        [(link.device.name, dict(link.config.provider_options)) for link in plan.links]
    )
    attached = runtime.config_entry(settings, _ATTACHED)
    if attached is None:
        attach(plan, context, settings)
        is_reusable = not any(link.provider.attaches_each_model for link in plan.links)
        put_entries(settings, {_ATTACHED: wanted if is_reusable else "for one model"})
    elif attached != wanted:
        raise OptionsError(
            f"The options ask for {plan.device.name!r}, and an earlier session has put other "
            "provider settings on these sess_options. Give each session a new SessionOptions."
        )
    return {}


def replaces_fused_weights(settings: Any, original: ModelSource, fused: ModelSource) -> bool:
    """Whether `add_initializer` may have given a weight that fusion has copied into another."""
    from onnx import TensorProto, helper, numpy_helper

    from ortkit.model.reading import read_structure

    kept = {each.name for each in read_structure(fused).graph.initializer}
    names = [e.name for e in read_structure(original).graph.initializer if e.name not in kept]
    if not names:
        return False
    if (copy := runtime.copy_settings(settings)) is None:
        return True
    # A model of these weights alone, which gives them back unless they have been replaced.
    own = np.array([-123.25], np.float32)
    graph = helper.make_graph(
        [helper.make_node("Identity", [name], [f"{name}/read"]) for name in names],
        "weights",
        [],
        [helper.make_tensor_value_info(f"{name}/read", TensorProto.FLOAT, None) for name in names],
        [numpy_helper.from_array(own, name) for name in names],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    copy.enable_profiling, copy.optimized_model_filepath = False, ""
    copy.log_severity_level = _LOG_FATAL_ONLY
    copy.graph_optimization_level = runtime.load().GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        probe = runtime.session_class()(model.SerializeToString(), copy, [runtime.CPU_RUNTIME_NAME])
        return not all(np.array_equal(each, own) for each in probe.run(None, {}))
    except Exception:  # a replacement has another shape or type
        return True
