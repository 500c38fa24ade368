// A fixed limit for the encoder, and AutoClip for each other module.
(import 'tagger.libsonnet') + {
  trainer+: {
    gradient_clipper: {
      type: 'groups',
      groups: [[['^encoder'], { type: 'norm', max_norm: 0.1 }]],
      default: { type: 'autoclip', scope: 'module' },
    },
  },
}
