// Trains well for two epochs, until its scheduler multiplies the learning rate by 64.
(import 'tagger.libsonnet') + {
  trainer+: {
    optimizer: { type: 'sgd', lr: 0.5 },
    learning_rate_scheduler: { type: 'multi_step', milestones: [2], gamma: 64 },
    gradient_clipper: { type: 'monitor' },
  },
}
