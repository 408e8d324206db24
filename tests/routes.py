"""The four ways to run a session, each as a function from feeds to arrays."""

import ortkit


def to_host(value):
    if isinstance(value, list):
        return [to_host(item) for item in value]
    return value.to_numpy() if isinstance(value, ortkit.Tensor) else value


def run(session, feeds):
    return session.run(feeds)


def run_tensors(session, feeds):
    return {name: to_host(value) for name, value in session.run_tensors(feeds).items()}


def bind(session, feeds):
    with session.bind(feeds) as binding:
        binding.run()
        binding.run()  # the second run is the one that writes straight into the buffers
        return {name: tensor.to_numpy() for name, tensor in binding.outputs.items()}


def scratchpad(session, feeds):
    with session.scratchpad() as pad:
        pad.run(feeds)
        return pad.run(feeds)


ALL = (run, run_tensors, bind, scratchpad)
UNBOUND = (run, run_tensors, scratchpad)
