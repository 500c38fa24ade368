// bfloat16 needs no scaler. On the CPU it needs torch 2.3 or later.
(import 'tagger.libsonnet') + {
  trainer+: {
    use_amp: true,
    amp_dtype: 'bfloat16',
    gradient_clipper: { type: 'auto' },
  },
}
