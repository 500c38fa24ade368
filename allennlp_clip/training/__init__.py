"""The parts that join a clipper to the AllenNLP trainer and its commands."""
