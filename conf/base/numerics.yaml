megatron_amp_O2: false
fp32_residual_connection: false

# fp16
native_amp_init_scale: 4294967296
native_amp_growth_interval: 1000
hysteresis: 2
fp16_lm_cross_entropy: false

# fp8
transformer_engine: false
fp8: false
fp8_e4m3: false
fp8_hybrid: false
fp8_interval: 1
fp8_margin: 0
fp8_amax_compute_algo: most_recent
fp8_amax_history_len: 1
reduce_amax: true

# Fused kernels
bias_activation_fusion: true
bias_dropout_add_fusion: true
masked_softmax_fusion: true
get_attention_mask_from_fusion: true
gradient_accumulation_fusion: false
persist_layer_norm: true
use_flash_attention: false
use_emha: false
onnx_safe: false
