# Merged into train.json: MONAI's UNet of the same size as our compact network, with the rest of our recipe.
network_def:
  _target_: monai.networks.nets.UNet
  spatial_dims: 2
  in_channels: 1
  out_channels: $len(@labels)
  channels: [16, 32, 64, 128, 256]
  strides: [2, 2, 2, 2]
  num_res_units: 2
  norm: batch
network: $@network_def.to(@device, memory_format=torch.channels_last)
