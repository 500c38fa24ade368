// A limit for each tensor, from a moving average of its own norms.
(import 'tagger.libsonnet') + {
  trainer+: {
    gradient_clipper: { type: 'adagc', max_norm: 0.25, warmup_steps: 50 },
  },
}
