// A limit taken from the norms so far.
(import 'tagger.libsonnet') + {
  trainer+: {
    gradient_clipper: { type: 'autoclip' },
  },
}
