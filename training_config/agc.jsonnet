// Each unit's gradient is limited by the size of its weights.
(import 'tagger.libsonnet') + {
  trainer+: {
    gradient_clipper: { type: 'agc' },
  },
}
