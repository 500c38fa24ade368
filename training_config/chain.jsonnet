// AutoClip, and then a fixed cap.
(import 'tagger.libsonnet') + {
  trainer+: {
    gradient_clipper: {
      type: 'chain',
      clippers: [{ type: 'autoclip' }, { type: 'norm', max_norm: 0.25 }],
    },
  },
}
