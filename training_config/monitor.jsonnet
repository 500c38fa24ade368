// Measures without clipping, so this one diverges. See what happened with `allennlp clip-report`.
(import 'tagger.libsonnet') + {
  trainer+: {
    gradient_clipper: { type: 'monitor' },
  },
}
