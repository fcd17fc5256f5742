"""Frames as an HTML page that needs no other file."""

import base64
import html
import io
import json
from collections.abc import Iterable
from string import Template

from PIL.Image import Image

_PAGE = Template("""<!doctype html>
<html lang="en">
<head><meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>$title</title></head>
<body style="margin: 0; font-family: sans-serif">
<img id="picture" alt="$title" src="$last" style="display: block; max-width: 100%">
<button id="toggle" style="width: 5em">Pause</button>
<input id="slider" type="range" min="0" max="$top" value="0" aria-label="Frame" style="width: 20em">
<script>
const pictures = $frames;
const [picture, toggle, slider] = ["picture", "toggle", "slider"].map(id => document.getElementById(id));
let playing = true;
function show(index) { slider.value = index; picture.src = pictures[index]; }
function play(on) { playing = on; toggle.textContent = on ? "Pause" : "Play"; }
toggle.onclick = () => play(!playing);
slider.oninput = () => { play(false); show(Number(slider.value)); };
setInterval(() => { if (playing) show((Number(slider.value) + 1) % pictures.length); }, $delay);
show(0);
</script>
</body>
</html>
""")


def page(frames: Iterable[Image], title: str, delay: int) -> str:
    """A player with a slider, `delay` milliseconds a frame. Without scripts it shows the last frame."""
    sources = list(map(_source, frames))
    return _PAGE.substitute(
        title=html.escape(title),
        last=sources[-1],
        top=len(sources) - 1,
        frames=json.dumps(sources),
        delay=delay,
    )


def _source(frame: Image) -> str:
    frame.save(buffer := io.BytesIO(), "png")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
