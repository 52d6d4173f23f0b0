"""Images, videos and overlays. Pixels are uint8 RGB; sizes are (height, width)."""

from uniaction_jax.media.images import cover_and_crop, read_image
from uniaction_jax.media.overlay import draw_overlay, draw_summary
from uniaction_jax.media.videos import (
    Video,
    check_video_output,
    read_metadata,
    read_video,
    stream_video,
    write_video,
)

__all__ = [
    "Video",
    "check_video_output",
    "cover_and_crop",
    "draw_overlay",
    "draw_summary",
    "read_image",
    "read_metadata",
    "read_video",
    "stream_video",
    "write_video",
]
