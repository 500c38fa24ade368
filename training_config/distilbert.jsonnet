// Fine-tunes DistilBERT as a tagger. It downloads the model, and needs Python 3.11 or later.
local name = 'distilbert/distilbert-base-uncased';
(import 'tagger.libsonnet') + {
  dataset_reader+: {
    token_indexers: { tokens: { type: 'pretrained_transformer_mismatched', model_name: name } },
  },
  model+: {
    text_field_embedder: {
      token_embedders: { tokens: { type: 'pretrained_transformer_mismatched', model_name: name } },
    },
    encoder: { type: 'pass_through', input_dim: 768 },
  },
  trainer+: {
    num_epochs: 1,
    optimizer: { type: 'huggingface_adamw', lr: 1e-4 },
    gradient_clipper: { type: 'autoclip' },
  },
}
