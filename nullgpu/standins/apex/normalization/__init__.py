from apex.normalization.fused_layer_norm import FusedLayerNorm, MixedFusedLayerNorm, MixedFusedRMSNorm

__all__ = ["FusedLayerNorm", "MixedFusedLayerNorm", "MixedFusedRMSNorm"]
