mcore_gpt: false

# Size
num_layers: 12
hidden_size: 768
ffn_hidden_size: 3072
encoder_seq_length: 512
make_vocab_size_divisible_by: 128

# Attention
attention_type: multihead
num_attention_heads: 12
num_query_groups: null
kv_channels: null
headscale: false
normalize_attention_scores: true
apply_query_key_layer_scaling: false

# Blocks
transformer_block_type: pre_ln
normalization: layernorm
layernorm_epsilon: 1.0e-5
activation: gelu
openai_gelu: false
bias: true

# Embeddings
pre_process: true
post_process: true
share_embeddings_and_output_weights: true
position_embedding_type: learned_absolute
max_position_embeddings: ${.encoder_seq_length}
rotary_percentage: 1.0
seq_len_interpolation_factor: null

# Initialisation and dropout
init_method_std: 0.02
use_scaled_init_method: true
use_cpu_initialization: false
attention_dropout: 0.1
hidden_dropout: 0.1
ffn_dropout: 0.0
