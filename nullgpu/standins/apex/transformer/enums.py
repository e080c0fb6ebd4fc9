from enum import Enum

AttnMaskType = Enum("AttnMaskType", ["padding", "causal"])
AttnType = Enum("AttnType", ["self_attn", "cross_attn"])
LayerType = Enum("LayerType", ["encoder", "decoder"])
ModelType = Enum("ModelType", ["encoder_or_decoder", "encoder_and_decoder"])
