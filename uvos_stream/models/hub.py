"""Pretrained models on the Hugging Face Hub, each pinned by revision and checksum."""

import hashlib
import logging
from dataclasses import dataclass, field
from pathlib import Path

from uvos_stream.errors import UsageError

log = logging.getLogger(__name__)

WEIGHTS_FILENAME = "model.safetensors"


@dataclass(frozen=True)
class PretrainedModel:
    """A pinned model. Heads and thresholds that were fitted to it need exactly these weights."""

    repository: str
    revision: str
    sha256: str
    size_mb: int
    extra_checksums: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each required file other than the weights, by file name."""
    outlier_layers: tuple[str, ...] = ()
    """Layers that are not quantised, because outliers in their inputs would use up int8's range."""

    @property
    def checksums(self) -> dict[str, str]:
        return {WEIGHTS_FILENAME: self.sha256, **self.extra_checksums}

    @property
    def is_downloaded(self) -> bool:
        return all(map(self._find_cached_file, self.checksums))

    def fetch_snapshot(self) -> Path:
        """Download any files that are not cached, verify all, and return their directory."""
        if not self.is_downloaded:
            log.warning("Downloading %s, which is %s MB.", self.repository, f"{self.size_mb:,}")
        for filename, sha256 in self.checksums.items():
            path = Path(self._find_cached_file(filename) or self._download_file(filename))
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
                    raise UsageError(
                        f"{path.resolve()} does not have the SHA-256 checksum that this version "
                        f"requires ({sha256}). Delete the file, and it will be downloaded again."
                    )
        return path.parent

    def _find_cached_file(self, filename: str) -> str | None:
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(self.repository, filename, revision=self.revision)
        return path if isinstance(path, str) else None

    def _download_file(self, filename: str) -> str:
        from huggingface_hub import constants, hf_hub_download

        try:
            return hf_hub_download(self.repository, filename, revision=self.revision)
        except Exception as error:  # The errors of huggingface_hub have no common base class.
            option = "" if self in DINOV2.values() else " --all"
            raise UsageError(
                f"Cannot download {self.repository} ({type(error).__name__}). To work offline, "
                f"run `uvos models download{option}` on a connected machine, then copy its Hugging "
                f"Face cache to {constants.HF_HOME} or point HF_HOME at the copy."
            ) from error


DINOV2 = {
    "dinov2-s": PretrainedModel(
        "timm/vit_small_patch14_dinov2.lvd142m",
        "4610ca143709d58a633b6397a74412c2c3842454",
        "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
        88,
    ),
    "dinov2-b": PretrainedModel(
        "timm/vit_base_patch14_dinov2.lvd142m",
        "4685c99dabffe5affac90bd99dbffd25801ae58d",
        "55cbb5d887b336d430e649c277b85a1429e724871f9d02ac16203235886d8c7b",
        346,
        outlier_layers=("blocks.8/mlp/fc2", "blocks.11/mlp/fc2"),
    ),
}
SAM = PretrainedModel(
    "facebook/sam2.1-hiera-tiny",
    "de431c4043854a71d8101e17995dfe596bf101a5",
    "48c14467e5cf9e51870511feb72c89688e82dd74523142c0538b663e193ac2a7",
    156,
    {"config.json": "860aff9751b139d83a4ad7df1e5535416fded533e0ead02625edbefcb9953cce"},
)
"""The model for click and box hints."""
SIGLIP = PretrainedModel(
    "google/siglip2-base-patch16-224",
    "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "612923381c76ec5a9bed335d1c48827e3f2e506ac31b044b63b2031fadee6a0b",
    1535,
    {
        "config.json": "fe8b5fe6d5734360678fd71c11c21e1ea3364bd8598d34295d9206335973ffd7",
        "tokenizer.json": "cb9140fae3ac5122c972d37adf83e1248471a38147ad76f8215c8872c6fd8322",
    },
    outlier_layers=("layers.5/mlp/fc2", "layers.6/mlp/fc2", "layers.9/mlp/fc2"),
)
"""The model for text prompts."""


def fetch_encoder_weights(name: str) -> Path:
    """Return the path of the weights of encoder `name`, downloading them if necessary."""
    return DINOV2[name].fetch_snapshot() / WEIGHTS_FILENAME
