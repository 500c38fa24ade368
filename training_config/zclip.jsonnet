// Spikes are clipped by their z-score. The cap guards the warm-up, where this model blows up.
(import 'tagger.libsonnet') + {
  trainer+: {
    gradient_clipper: { type: 'zclip', max_norm: 0.25 },
  },
}
