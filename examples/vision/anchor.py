"""Make a quick stand-in for an aligned model: anchor.py FOLDER

Predicting a little less noise leaves brighter pictures. A real anchor comes from preference tuning.
"""

import sys

from diffusers import DDPMPipeline

pipeline = DDPMPipeline.from_pretrained("google/ddpm-cifar10-32", use_safetensors=True)
pipeline.unet.conv_out.bias.data -= 0.03
pipeline.save_pretrained(sys.argv[1])
