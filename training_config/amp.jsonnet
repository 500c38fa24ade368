// Mixed precision. On the CPU it needs torch 2.3 or later. For a GPU, set cuda_device to 0.
(import 'tagger.libsonnet') + {
  trainer+: {
    use_amp: true,
    gradient_clipper: { type: 'autoclip' },
  },
}
