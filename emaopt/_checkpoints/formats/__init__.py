"""The checkpoint file formats, and trees in memory.

To add a format, subclass `base.FileFormat` in a new module and list it in `FORMATS`.
"""

from emaopt._checkpoints.formats.hugging_face import SafetensorsFormat
from emaopt._checkpoints.formats.orbax import OrbaxFormat
from emaopt._checkpoints.formats.pickles import PickleFormat

# The first format that detects a path opens it.
FORMATS = [OrbaxFormat(), SafetensorsFormat(), PickleFormat()]
# The output format for a source that has none, such as a tree in memory.
DEFAULT_FORMAT = OrbaxFormat()
