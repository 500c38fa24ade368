// AdamW at 100 times a good rate. No limit on the gradient can save it, but 'auto' does.
(import 'tagger.libsonnet') + {
  trainer+: {
    optimizer: { type: 'adamw', lr: 1 },
    gradient_clipper: { type: 'auto' },
  },
}
