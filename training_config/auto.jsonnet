// No threshold to tune.
(import 'tagger.libsonnet') + {
  trainer+: {
    gradient_clipper: { type: 'auto' },
  },
}
