func.func @main(
    %v0: tensor<1x4x5x5xf32>,
    %v1: tensor<6x2x3x3xf32>) -> (tensor<1x6xf32>) {
  %v2 = "stablehlo.convolution"(%v0, %v1) {dimension_numbers = #stablehlo.conv<[b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1]>, feature_group_count = 2 : i64, batch_group_count = 1 : i64, padding = dense<[[1, 1], [1, 1]]> : tensor<2x2xi64>, window_strides = array<i64: 2, 2>, rhs_dilation = array<i64: 1, 1>, lhs_dilation = array<i64: 1, 1>, precision_config = [#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]} : (tensor<1x4x5x5xf32>, tensor<6x2x3x3xf32>) -> (tensor<1x6x3x3xf32>)
  %v4 = "stablehlo.constant"() {value = dense<"0x00000000"> : tensor<f32>} : () -> (tensor<f32>)
  %v3 = "stablehlo.reduce"(%v2, %v4) ({
  ^bb0(%v5: tensor<f32>, %v6: tensor<f32>):
    %v7 = "stablehlo.add"(%v5, %v6) : (tensor<f32>, tensor<f32>) -> (tensor<f32>)
    "stablehlo.return"(%v7) : (tensor<f32>) -> ()
  }) {dimensions = array<i64: 2, 3>} : (tensor<1x6x3x3xf32>, tensor<f32>) -> (tensor<1x6xf32>)
  "func.return"(%v3) : (tensor<1x6xf32>) -> ()
}
