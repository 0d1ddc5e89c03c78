import pytest


@pytest.fixture
def input_recorder():
    """A function that hooks a layer, and returns the list of its first argument in each call."""

    def record_inputs(layer):
        inputs = []
        layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0].detach()))
        return inputs

    return record_inputs
