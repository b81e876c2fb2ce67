# Merged after stock_inference.yaml for a bundle that resizes each 2D image to its window.
preprocessing:
  _target_: Compose
  transforms:
    - {_target_: LoadImaged, keys: image, ensure_channel_first: true, reader: PILReader, converter: "$lambda image: image.convert('L')"}
    - {_target_: Flipd, keys: image, spatial_axis: [0, 1]}
    - {_target_: ScaleIntensityRangePercentilesd, keys: image, lower: "@intensity_range#0", upper: "@intensity_range#1", b_min: 0, b_max: 1, clip: true}
    - {_target_: Resized, keys: image, spatial_size: "@roi_size", mode: bilinear}
inferer: {_target_: SimpleInferer}
postprocessing#transforms#3#output_ext: .png
