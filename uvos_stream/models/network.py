"""The trained modules of a model, and loading them from a model file."""

from safetensors.torch import load, load_file
from torch import nn

from uvos_stream.errors import UsageError
from uvos_stream.models.architecture import Architecture
from uvos_stream.models.encoders import DeepLabV3, Dinov2
from uvos_stream.models.file import PROPAGATOR_PATH, ModelFile
from uvos_stream.models.head import Head
from uvos_stream.models.instance_head import InstanceHead
from uvos_stream.models.manet import Manet
from uvos_stream.models.propagator import MaskPropagator
from uvos_stream.models.rgbl import Rgbl
from uvos_stream.models.tracking_head import MaskTrackingHead


class Network(nn.Module):
    """The modules that a model file stores. The attribute names are its key prefixes.

    Attributes:
        head: The selection head. In an instance model it only selects the subjects, and the next
            two heads predict their masks.
        finder: The instance head, or None unless `architecture.things` is set.
        follower: The mask tracking head, or None unless `architecture.things` is set.
        trunk: The trainable encoder, or None if the encoder is frozen.
    """

    def __init__(self, architecture: Architecture, *, pretrained: bool = False) -> None:
        super().__init__()
        self.architecture = architecture
        self.head: Head = Rgbl(architecture) if architecture.name == "rgbl" else Manet(architecture)
        self.finder = InstanceHead(architecture) if architecture.things else None
        self.follower = MaskTrackingHead(architecture) if architecture.things else None
        self.trunk = (
            None
            if architecture.has_frozen_encoder
            else DeepLabV3(architecture.encoder, pretrained=pretrained)
        )

    def load_encoder(self) -> nn.Module:
        """Return the trainable encoder if there is one, and otherwise load the frozen DINOv2."""
        return self.trunk or Dinov2(self.architecture.encoder)


def load_network(model: ModelFile) -> Network:
    """Build the network of `model`, load its weights, and return it in evaluation mode."""
    network = Network(model.architecture)
    try:
        network.load_state_dict(load(model.content))
    except RuntimeError as error:
        raise UsageError(
            f"The weights in {model.name} do not match its architecture: {error}"
        ) from error
    return network.eval()


def load_propagator() -> MaskPropagator:
    """Return the shipped mask propagator in evaluation mode."""
    propagator = MaskPropagator()
    propagator.load_state_dict(load_file(PROPAGATOR_PATH))
    return propagator.eval()
