"""nullgpu's plain-torch stand-in for the parts of apex that NeMo 1.x imports. It has no distributed Adam."""
