// A fixed limit at first, and an adaptive one later.
(import 'tagger.libsonnet') + {
  trainer+: {
    gradient_clipper: {
      type: 'schedule',
      phases: [[1, { type: 'norm', max_norm: 0.25 }], [60, { type: 'auto' }]],
    },
  },
}
