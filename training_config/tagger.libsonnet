// A small ReLU RNN tagger, on the data that make_data.py generates. Its learning rate is too high
// for it to train without clipping.
local here = std.substr(std.thisFile, 0, std.length(std.thisFile) - std.length('tagger.libsonnet'));
{
  random_seed: 10,
  numpy_seed: 10,
  pytorch_seed: 10,
  dataset_reader: { type: 'sequence_tagging', word_tag_delimiter: '/' },
  train_data_path: here + 'data/train.txt',
  validation_data_path: here + 'data/dev.txt',
  model: {
    type: 'simple_tagger',
    text_field_embedder: { token_embedders: { tokens: { type: 'embedding', embedding_dim: 32 } } },
    encoder: { type: 'rnn', input_size: 32, hidden_size: 64, nonlinearity: 'relu' },
  },
  data_loader: { batch_size: 16, shuffle: true },
  trainer: {
    num_epochs: 5,
    cuda_device: -1,
    validation_metric: '+accuracy',
    optimizer: { type: 'sgd', lr: 4 },
  },
}
