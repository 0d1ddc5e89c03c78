"""The architecture description that is stored in a model file. This module does not import torch.

The field names are part of the model file format and of training recipes.
"""

from typing import Literal, Self

from pydantic import Field, model_validator

from uvos_stream.config import Section

EncoderName = Literal["dinov2-s", "dinov2-b", "resnet18", "resnet34", "resnet50", "resnet101"]


class RgblOptions(Section):
    """Ablation options from table 4 of the RGBL paper. With all disabled, the network is AGNN."""

    centre: Literal["none", "coarse", "fine"] = "fine"
    boundary: Literal["none", "estimate", "attention"] = "attention"
    local_layers: int = Field(1, ge=0, le=4)
    rounds: int = Field(
        3, ge=0, le=9, description="K, the number of message-passing rounds in the global graph."
    )


class ManetOptions(Section):
    """Ablation options from table I of the MANet paper."""

    depths: Literal["deep", "shallow", "both"] = "both"
    reference: Literal["first", "previous", "random"] = "first"


class Architecture(Section):
    """The encoder and the heads of a model.

    A DINOv2 encoder is frozen and is downloaded from the model hub. A ResNet is the backbone of a
    DeepLabv3 that is trained end to end, and its weights are stored in the model file.
    """

    name: Literal["rgbl", "manet"] = "rgbl"
    encoder: EncoderName = "dinov2-s"
    width: int = Field(
        128, ge=32, le=1024, multiple_of=32, description="The number of channels in the head."
    )
    nodes: int = Field(
        5,
        ge=1,
        le=128,
        description="The side length of the pooled feature grid that other views attend to.",
    )
    motion: bool = Field(True, description="Whether the motion cue is an input of the head.")
    detail: bool = Field(True, description="Whether a decoder refines mask edges from the pixels.")
    side: int | None = Field(
        None,
        ge=32,
        le=2048,
        description="The input size for inference as in the papers: one full-frame pass on every "
        "frame, and no crop passes.",
    )
    things: bool = Field(
        False,
        description="Whether the model detects and tracks instances. If false, the whole "
        "foreground is one subject.",
    )
    rgbl: RgblOptions = RgblOptions()
    manet: ManetOptions = ManetOptions()

    @model_validator(mode="after")
    def _validate_instance_options(self) -> Self:
        if self.things and (self.side or not self.has_frozen_encoder):
            raise ValueError(
                "things=true requires a dinov2 encoder and side=null, but got "
                f"encoder={self.encoder} and side={self.side}"
            )
        return self

    @property
    def has_frozen_encoder(self) -> bool:
        return self.encoder.startswith("dinov2")
