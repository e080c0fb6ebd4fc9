tokenizer:
  library: megatron
  type: GPT2BPETokenizer
  vocab_file: null
  merge_file: null
  model: null
  delimiter: null
  sentencepiece_legacy: false

data:
  data_prefix: ???  # [PREFIX], or [WEIGHT, PREFIX, WEIGHT, PREFIX, ...]
  data_impl: mmap
  splits_string: 900,50,50
  seq_length: ${model.encoder_seq_length}

  # Sampling
  shuffle_documents: true
  index_mapping_dir: null
  exchange_indices_distributed: false
  no_seqlen_plus_one_input_tokens: false

  # Loading
  dataloader_type: single
  num_workers: 2
  skip_warmup: true
  validation_drop_last: true
  pad_samples_to_global_batch_size: false

  # At a document's end
  eod_mask_loss: false
  reset_attention_mask: false
  reset_position_ids: false
