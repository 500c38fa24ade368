// Trains well under AdamW at first, until its scheduler has raised the learning rate too far.
(import 'tagger.libsonnet') + {
  trainer+: {
    num_epochs: 7,
    optimizer: { type: 'adamw', lr: 0.01 },
    learning_rate_scheduler: { type: 'exponential', gamma: 2.5 },
    gradient_clipper: { type: 'monitor' },
  },
}
