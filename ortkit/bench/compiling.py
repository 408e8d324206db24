"""What a provider that compiles needs of a benchmark: fixed dims, and a load with no cache."""

from dataclasses import replace
from time import perf_counter

from ortkit._util.files import cache_moved_to
from ortkit._util.scratch import working_folder
from ortkit.device import provider_of
from ortkit.engine import Engine
from ortkit.errors import InputError
from ortkit.model.outline import outline_if_any
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.rewrite import cache
from ortkit.runtime import CPU_RUNTIME_NAME
from ortkit.samples import InputFlags, find_mix


def with_fixed_dims(
    engine: Engine, model: ModelSource, options: Options, flags: InputFlags
) -> tuple[Options, InputFlags]:
    """For a provider of static shapes, move the sizes of the inputs into `options.dims`."""
    provider = provider_of(engine.device(options.devices or options.provider))
    outline = outline_if_any(model) if provider.info.static_shapes else None
    if outline is None or set(outline.dim_names) <= options.dims.keys():
        return options, flags
    own = {"dims": options.dims, "op_libraries": options.op_libraries}
    with engine.session(model, Options(provider=CPU_RUNTIME_NAME).replace(**own)) as session:
        mix = find_mix(model, session, flags)
    if len(mix.workloads) > 1:
        raise InputError(
            f"Provider {provider.name!r} compiles for one shape, and these inputs have "
            f"{len(mix.workloads)}. Give each --dim one size, or --inputs of one shape."
        )
    dims = {
        dim: size
        for note in mix.first.notes
        for dim, size in zip(outline.inputs.get(note.name) or (), note.shape, strict=False)
        if isinstance(dim, str) and size
    }
    unfixed = [text for text in flags.dims if text.rpartition("=")[0].strip() not in dims]
    return options.replace(dims=dims), replace(flags, dims=unfixed)


def load_times(
    engine: Engine, model: ModelSource, options: Options
) -> tuple[float, float] | tuple[None, None]:
    """Milliseconds to load one session with an empty cache and with a full one, if it uses any."""

    def load() -> float:
        start = perf_counter()
        with engine.session(model, options):
            return (perf_counter() - start) * 1000

    if not (options.fuse or provider_of(engine.device(options.provider)).has_cache):
        return None, None
    hits, first_ms = cache.lookups["hit"], load()
    if cache.lookups["hit"] == hits:
        return first_ms, load()
    cached_ms = load()  # the first may have found only some of what it needed
    with (
        working_folder() as empty,
        cache_moved_to(str(empty)),
    ):
        return load(), cached_ms
