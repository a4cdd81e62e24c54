# What is skipped, and why. Every entry was seen to fail as it says, on the versions in docs/results.md.
# `converter-tests run --audit-blacklist` checks that they still do.

# litert-torch
- pattern: torchvision/(fasterrcnn|maskrcnn|keypointrcnn|retinanet|fcos|ssd).*
  targets: [litert]
  reason: torch.export cannot trace the post-processing, which branches on how many boxes there are
  stage: convert
- pattern: torchvision/mvit_v1_b
  targets: [litert]
  reason: the converter's own passes die of a segmentation fault
  stage: convert
- pattern: torchvision/mvit_v2_s
  targets: [litert]
  reason: tfl.add is refused on the 8-D tensors of the relative position bias
  stage: convert
- pattern: torchvision/raft_large
  targets: [litert]
  reason: tfl.maximum is refused on the 6-D tensor of the upsampling mask
  stage: convert
- pattern: custom/DetectorHead
  targets: [litert]
  reason: tfl.pow is refused on a 5-D tensor
  stage: convert
- pattern: custom/PaddedDeconv
  targets: [litert]
  reason: a transposed convolution with this padding and output padding stays an illegal mhlo.convolution
  stage: convert
- pattern: custom/FlipAndRoll
  targets: ['litert:kernels=xnnpack', 'litert:kernels=builtin', 'litert:kernels=reference', 'litert:kernels=xnnpack-fp16']
  reason: a flip of two axes becomes one REVERSE_V2, whose kernel refuses axes that are not adjacent
  stage: run
- pattern: custom/NearestUneven
  targets: [litert]
  reason: wrong values; nearest resizing gets half_pixel_centers, which is PyTorch's nearest-exact
  stage: compare
- pattern: custom/StridedConstantChain
  targets: [litert]
  reason: wrong values on some runs; constants are cached by the address of a freed contiguous copy
  stage: compare
  flaky: true
- pattern: custom/OneMinusPermuted
  targets: [litert]
  reason: wrong values; a constant minus a permuted tensor comes out negated
  stage: compare
- pattern: custom/MaxPoolCeilExactFit
  targets: ['litert:kernels=xnnpack', 'litert:kernels=builtin', 'litert:kernels=reference', 'litert:kernels=gpu', 'litert:kernels=gpu-fp32']
  reason: wrong shape; with ceil_mode, an axis that the windows already fit gets one more
  stage: compare
- pattern: custom/MaxPoolCeilExactFit
  targets: ['litert:kernels=xnnpack-fp16']
  reason: with ceil_mode, the pooling makes one more row than the file declares, so its output cannot be allocated
  stage: run
- pattern: custom/MaxPoolIndices
  targets: [litert]
  reason: wrong values; the indices are all zeros
  stage: compare
- pattern: timm/csatv2
  targets: [litert]
  reason: a matrix product in its attention is lowered with contracting sizes that do not match
  stage: convert
- pattern: timm/efficientvim_m1
  targets: [litert]
  reason: a 1-D convolution becomes a tfl.batch_matmul of the wrong output rank
  stage: convert
- pattern: timm/haloregnetz_b
  targets: [litert]
  reason: unfolding the attention windows needs a tfl.pad on more than five axes
  stage: convert
- pattern: timm/volo_d1_224
  targets: [litert]
  reason: it writes a STABLEHLO_SCATTER whose combining function the kernel does not support
  stage: load

# TinyNeuralNetwork
- pattern: torchvision/(convnext_.*|swin_[tsb])|custom/(Exact|Tanh)Gelu
  targets: [tinynn]
  reason: wrong values; GELU's approximate flag is inverted
  stage: compare
- pattern: torchvision/vit_.*
  targets: [tinynn]
  reason: aten::_native_multi_head_attention has no translation
  stage: convert
- pattern: torchvision/swin_v2_.*
  targets: [tinynn]
  reason: aten::numel and aten::zero_ have no translation
  stage: convert
- pattern: torchvision/maxvit_t
  targets: [tinynn]
  reason: aten::einsum has no translation
  stage: convert
- pattern: torchvision/(fasterrcnn|maskrcnn|keypointrcnn|retinanet|fcos|ssd).*
  targets: [tinynn]
  reason: several operators of the resizing and the post-processing have no translation, aten::numel among them
  stage: convert
- pattern: torchvision/(mc3_18|r2plus1d_18|r3d_18|s3d|mvit_.*|swin3d_.*)
  targets: [tinynn]
  reason: 3-D pooling has no translation
  stage: convert
- pattern: torchvision/raft_.*
  targets: [tinynn]
  reason: aten::grid_sampler has no translation
  stage: convert
- pattern: torchvision/regnet_y_128gf
  targets: [tinynn]
  reason: it cannot write a file of over 2 GB
  stage: convert
- pattern: custom/(CausalAttention|CrossAttention|EncoderLayer)
  targets: [tinynn]
  reason: aten::scaled_dot_product_attention and aten::unflatten have no translation
  stage: convert
- pattern: custom/(BicubicResize|GridSample|Pool3d|RmsNorm|SameConvEvenKernel)
  targets: [tinynn]
  reason: no translation of upsample_bicubic2d, grid_sampler, max_pool3d, rms_norm or _convolution_mode
  stage: convert
- pattern: custom/(AdaptivePoolUneven|AvgPoolDivisor|AvgPoolOverhang|MaxPoolDilated)
  targets: [tinynn]
  reason: it refuses uneven adaptive pooling, divisor_override, ceil_mode in average pooling, and dilation
  stage: convert
- pattern: custom/(ReplicatePad|WrapAroundPad)
  targets: [tinynn]
  reason: it refuses the replicate and circular modes of padding
  stage: convert
- pattern: custom/ActivationParameters
  targets: [tinynn]
  reason: it refuses an ELU whose alpha is not 1
  stage: convert
- pattern: custom/LstmExplicitState
  targets: [tinynn]
  reason: it refuses an LSTM whose state is an output, and suggests unroll_rnn=true
  stage: convert
- pattern: custom/ConstantPadAndCrop
  targets: [tinynn]
  reason: a negative width goes into PADV2, whose kernel refuses it
  stage: load
- pattern: custom/DepthwiseDeconv
  targets: [tinynn]
  reason: a grouped transposed convolution is written as an ungrouped one, whose bias then has the wrong size
  stage: load
- pattern: custom/IntegerDivision
  targets: [tinynn]
  reason: it writes a DIV on int64, which the kernel does not take
  stage: run
- pattern: custom/AddIntoSlice
  targets: [tinynn]
  reason: wrong values; a write through a view is lost
  stage: compare
- pattern: custom/NormBeforePaddedConv
  targets: [tinynn]
  reason: wrong values at the edges; a batch norm is folded into the padded convolution after it
  stage: compare
- pattern: custom/MaxPoolEvenPadded
  targets: [tinynn]
  reason: wrong shape; the output loses a row and a column
  stage: compare
- pattern: custom/MaxPoolIndices
  targets: [tinynn]
  reason: aten::max_pool2d_with_indices has no translation
  stage: convert
- pattern: custom/WriteIntoSlice
  targets: [tinynn]
  reason: it writes a RESHAPE of 15 values into 5; running that corrupts the heap, so how it fails varies
  flaky: true

# torch.onnx.export
- pattern: torchvision/(fasterrcnn|maskrcnn|keypointrcnn|retinanet|fcos|ssd).*
  targets: ['onnx:exporter=dynamo', 'onnx2tf:exporter=dynamo']
  reason: torch.export cannot trace the post-processing, which branches on how many boxes there are
  stage: convert
- pattern: timm/(hiera_tiny_224|nest_tiny_jx|twins_svt_small)
  targets: ['onnx:exporter=dynamo', 'tvm:exporter=dynamo']
  reason: scaled_dot_product_attention is translated only for 4-D tensors, and these have five axes
  stage: convert
- pattern: custom/AvgPoolDivisor
  targets: [onnx, onnx2tf, tvm]
  reason: wrong values; both exporters drop divisor_override
  stage: compare

# onnx2tf
- pattern: custom/ActivationParameters
  targets: [onnx2tf]
  reason: wrong values; it drops the alpha of ELU
  stage: compare
- pattern: custom/TanhGelu
  targets: ['onnx2tf:exporter=dynamo']
  reason: wrong values; it computes the exact GELU
  stage: compare
- pattern: custom/SoftmaxAxes
  targets: [onnx2tf]
  reason: wrong values; log_softmax of scores that lie far apart gives -inf
  stage: compare
- pattern: custom/Moments
  targets: [onnx2tf]
  reason: wrong values; F.normalize of zeros gives NaN
  stage: compare
- pattern: custom/AvgPoolOverhang
  targets: [onnx2tf]
  reason: wrong values; with ceil_mode, the last windows get the wrong divisor
  stage: compare
- pattern: custom/BilinearScaleFactor
  targets: [onnx2tf]
  reason: wrong shape; it rounds the scaled size to the nearest, where PyTorch and ONNX round down
  stage: compare
- pattern: custom/(MaxPoolDilated|WrapAroundPad)
  targets: ['onnx2tf:exporter=dynamo']
  reason: it refuses dilated max pooling and the padding mode wrap
  stage: convert
- pattern: custom/(FlipAndRoll|MaxPoolIndices)
  targets: [onnx2tf]
  reason: it writes a custom operator, which no runtime has, for a reversed slice and for pooling with indices
  stage: load
- pattern: custom/Pool3d|torchvision/s3d
  targets: [onnx2tf]
  reason: with 3-D pooling, the file reads a tensor that nothing writes
  stage: run
- pattern: torchvision/raft_large
  targets: [onnx2tf]
  reason: XNNPACK, the interpreter's default, fails to take over a SUM of the file
  stage: load

# Several converters
- pattern: custom/BilinearScaleFactor
  targets: [litert, tinynn, tvm, 'executorch:kernels=xnnpack']
  reason: wrong values; it samples by the ratio of the rounded sizes, not by scale_factor
  stage: compare

# LiteRT's float16 kernels, which depend on the processor, and its GPU
- pattern: custom/Moments
  targets: ['litert:kernels=xnnpack-fp16']
  reason: wrong values; on an x86 processor without AVX512-FP16, a variance comes out as zeros
  stage: compare
  flaky: true
- pattern: custom/(Bilinear(AlignCorners|HalfPixel)|DecoderDeconv|IntegerInputs|MaxPoolDilated|Pool3d|ReflectPad|RunningSum|TopAndArgmax)
  targets: ['litert:kernels=xnnpack-fp16']
  reason: on such a processor no operator computes in float16, so nothing is shown about it
  stage: compare
  flaky: true
- pattern: custom/AvgPoolOverhang
  targets: ['litert:kernels=gpu', 'litert:kernels=gpu-fp32']
  reason: wrong values; the GPU leaves the zeros of a PAD out of the average pooling that follows it
  stage: compare
- pattern: custom/FlipAndRoll
  targets: ['litert:kernels=gpu', 'litert:kernels=gpu-fp32']
  reason: wrong values; the GPU puts zeros into a flipped last axis of 11, and is right on one of 12
  stage: compare
- pattern: custom/GroupedConv
  targets: ['litert:kernels=gpu', 'litert:kernels=gpu-fp32']
  reason: wrong values; a grouped convolution with two output channels to a group returns zeros
  stage: compare
- pattern: custom/StackedGru
  targets: ['litert:kernels=gpu', 'litert:kernels=gpu-fp32']
  reason: wrong values; the GPU gets a GRU wrong on a batch of two, and right on a batch of one
  stage: compare
- pattern: custom/TopAndArgmax
  targets: ['litert:kernels=gpu', 'litert:kernels=gpu-fp32']
  reason: wrong values; the GPU's TOPK_V2 is wrong on rows of 17, and right on rows of 16
  stage: compare
- pattern: custom/(DecoderDeconv|MaxPoolDilated|Pool3d|Volume3d)
  targets: ['litert:kernels=gpu', 'litert:kernels=gpu-fp32']
  reason: the GPU refuses every operator, so nothing is shown about it
  stage: compare

# ExecuTorch
- pattern: custom/TanhGelu
  targets: ['executorch:kernels=xnnpack']
  reason: wrong values; the XNNPACK delegate computes the exact GELU, whatever approximate says
  stage: compare
- pattern: custom/IntegerDivision
  targets: [executorch]
  reason: wrong values; the remainder of integers takes the dividend's sign, so -3 % 4 is -3
  stage: compare
- pattern: custom/Pool3d
  targets: [executorch]
  reason: the runtime has no kernel for max_pool3d_with_indices
  stage: load
- pattern: custom/(Volume3d|ConstantPadAndCrop)
  targets: [executorch]
  reason: its kernels refuse a 3-D convolution, and a negative width of padding
  stage: run

# TVM
- pattern: custom/(BidirectionalLstm|LstmExplicitState|StackedGru)
  targets: [tvm]
  reason: Relax's ONNX importer has no LSTM or GRU
  stage: convert
- pattern: custom/MaxPoolIndices
  targets: [tvm]
  reason: Relax's ONNX importer gives MaxPool no second output
  stage: convert
- pattern: custom/(CrossAttention|EncoderLayer)
  targets: ['tvm:layout=nhwc,exporter=dynamo']
  reason: ConvertLayout throws std::bad_alloc on a squeeze whose axis is negative
  stage: convert
