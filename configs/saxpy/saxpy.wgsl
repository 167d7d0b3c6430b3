@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read> y: array<f32>;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;
@group(0) @binding(3) var<uniform> n: u32;
@group(0) @binding(4) var<uniform> a: f32;

@compute @workgroup_size(256)
fn saxpy(@builtin(global_invocation_id) gid: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let i = gid.y * groups.x * 256 + gid.x;
    if i < n {
        out[i] = a * x[i] + y[i];
    }
}
