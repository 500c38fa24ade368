// A fixed limit on the norm.
(import 'tagger.libsonnet') + {
  trainer+: {
    gradient_clipper: { type: 'norm', max_norm: 0.25 },
  },
}
