// A fixed limit on each element.
(import 'tagger.libsonnet') + {
  trainer+: {
    gradient_clipper: { type: 'value', clip_value: 0.01 },
  },
}
