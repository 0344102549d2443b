"""A 3D photo as binary glTF 2.0: a textured, unlit mesh for each plane, and the camera that took the photo."""

import io
import json
import math
import struct
from typing import Any

import cv2
import numpy as np

from project.tasks.view_synthesis.rendering.camera import FOCAL
from project.tasks.view_synthesis.rendering.photo3d import Cutout, Photo3D

_CELLS = 96  # along the photo's long side
_FARTHEST = 5.0  # where a disparity of 0 lies, when one of 1 is 1 away
_FLOAT, _UNSIGNED_INT, _LINEAR, _CLAMP, _VERTICES, _INDICES = 5126, 5125, 9729, 33071, 34962, 34963


def glb(photo: Photo3D) -> bytes:
    focal, binary = FOCAL * max(photo.size), bytearray()
    lists = ("bufferViews", "accessors", "images", "textures", "materials")
    document: dict[str, Any] = {name: [] for name in lists}

    def add(name: str, entry: dict[str, Any]) -> int:
        document[name].append(entry)
        return len(document[name]) - 1

    def view(data: bytes, **more: int) -> int:
        entry = {"buffer": 0, "byteOffset": len(binary), "byteLength": len(data)}
        binary.extend(data + bytes(-len(data) % 4))
        return add("bufferViews", entry | more)

    def vectors(values: np.ndarray) -> int:
        values = values.astype("<f4")
        entry = {"bufferView": view(values.tobytes(), target=_VERTICES), "componentType": _FLOAT, "count": len(values)}
        bounds = {"min": values.min(0).tolist(), "max": values.max(0).tolist()}
        return add("accessors", entry | bounds | {"type": f"VEC{values.shape[1]}"})

    primitives = []
    for cutout in reversed(photo.cutouts()):  # farthest first, for viewers that blend in the file's order
        positions, uv, faces = _mesh(cutout, photo.size, focal)
        cutout.picture.save(png := io.BytesIO(), "PNG", compress_level=3)
        image = add("images", {"bufferView": view(png.getvalue()), "mimeType": "image/png"})
        colour = {"baseColorTexture": {"index": add("textures", {"source": image, "sampler": 0})}, "metallicFactor": 0}
        material = {"pbrMetallicRoughness": colour, "alphaMode": "BLEND", "extensions": {"KHR_materials_unlit": {}}}
        indices = {"bufferView": view(faces.astype("<u4").tobytes(), target=_INDICES), "count": faces.size}
        primitives.append(
            {
                "attributes": {"POSITION": vectors(positions), "TEXCOORD_0": vectors(uv)},
                "indices": add("accessors", indices | {"componentType": _UNSIGNED_INT, "type": "SCALAR"}),
                "material": add("materials", material),
            }
        )
    height, width = photo.size
    lens = {"yfov": 2 * math.atan(height / 2 / focal), "aspectRatio": width / height, "znear": 0.05}
    document |= {
        "asset": {"version": "2.0", "generator": "Quintet"},
        "extensionsUsed": ["KHR_materials_unlit"],
        "scene": 0,
        "scenes": [{"nodes": [0, 1]}],
        "nodes": [{"name": "photo", "mesh": 0}, {"name": "camera", "camera": 0}],
        "meshes": [{"primitives": primitives}],
        "cameras": [{"type": "perspective", "perspective": lens}],
        "samplers": [{"magFilter": _LINEAR, "minFilter": _LINEAR, "wrapS": _CLAMP, "wrapT": _CLAMP}],
        "buffers": [{"byteLength": len(binary)}],
    }
    text = json.dumps(document).encode()
    text += b" " * (-len(text) % 4)
    chunks = struct.pack("<I4s", len(text), b"JSON") + text + struct.pack("<I4s", len(binary), b"BIN") + binary
    return struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks


def _mesh(cutout: Cutout, size: tuple[int, int], focal: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Positions, texture coordinates and triangles of a grid over the cells that are not empty."""
    width, height = cutout.picture.size
    columns, rows = (math.ceil(side * _CELLS / max(size)) for side in (width, height))
    alpha = np.asarray(cutout.picture.getchannel("A"), np.float32)
    used = cv2.resize(alpha, (columns, rows), interpolation=cv2.INTER_AREA) > 0
    corner = np.arange((rows + 1) * (columns + 1)).reshape(rows + 1, -1)[:-1, :-1][used]
    below = corner + columns + 1
    vertices, faces = np.unique(np.stack([corner, below, below + 1, below + 1, corner + 1, corner], 1), False, True)
    u, v = vertices % (columns + 1) / columns, vertices // (columns + 1) / rows
    disparity = cutout.disparity[np.rint(v * (height - 1)).astype(int), np.rint(u * (width - 1)).astype(int)]
    depth = 1 / (1 / _FARTHEST + (1 - 1 / _FARTHEST) * disparity)
    x, y = cutout.left + u * width - size[1] / 2, cutout.top + v * height - size[0] / 2
    # In glTF, y points up and the camera looks along -z.
    return np.stack([x / focal * depth, -y / focal * depth, -depth], 1), np.stack([u, v], 1), faces.ravel()
