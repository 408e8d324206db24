"""An OpenVINO provider for ortkit. Its tensors are in host memory, so the defaults serve."""

from ortkit.plugin import Options, ProviderInfo, SessionConfig, hookimpl


@hookimpl
def ortkit_provider_info() -> ProviderInfo:
    return ProviderInfo(
        name="openvino",
        runtime_name="OpenVINOExecutionProvider",
        api_version=1,
        install_hint="Uninstall other onnxruntime wheels, then: pip install onnxruntime-openvino",
        option_keys=("cache_dir", "device_type", "load_config", "num_streams", "precision"),
    )


@hookimpl
def ortkit_session_config(options: Options) -> SessionConfig:
    # OpenVINO has threads of its own, which the runtime's setting does not reach.
    settings = {"device_type": "CPU", "num_of_threads": options.intra_threads}
    return SessionConfig.from_options(
        options, provider_options={**settings, **options.provider_options}
    )
