"""Pickled checkpoints, which are detected only to explain how to convert them."""

from etils import epath

from emaopt._checkpoints.files import glob_directory, is_file_with_suffix
from emaopt._checkpoints.formats.base import FileFormat, LazyResult, get_weights_path
from emaopt._checkpoints.formats.hugging_face import SafetensorsFormat
from emaopt._checkpoints.source import Contents


class PickleFormat(FileFormat):
    name = "pickle"
    suffixes = ".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle"
    is_fallback = True  # pickles are often kept next to their converted files

    def detect(self, path: epath.Path, subtree: str | None) -> bool:
        return bool(self._find_files(path, subtree))

    def open(self, path: epath.Path, subtree: str | None) -> Contents:
        raise ValueError(
            f"{self._find_files(path, subtree)[0]} is a pickle, and loading it can "
            "execute arbitrary code. If you trust it, convert it with "
            'safetensors.torch.save_file(torch.load(path), "model.safetensors"), or '
            "with save_pretrained in transformers."
        )

    def write(self, result: LazyResult, path: epath.Path) -> None:
        SafetensorsFormat().write(result, path)

    def _find_files(self, path: epath.Path, subtree: str | None) -> list[epath.Path]:
        """Finds the pickles that may contain weights, unlike `optimizer.pt`."""
        candidates = [path, *glob_directory(get_weights_path(path, subtree), "*model*")]
        return [x for x in candidates if is_file_with_suffix(x, self.suffixes)]
