//! Measures each figure beside its baseline in the same run, and prints a Markdown table.

#[cfg(target_os = "linux")]
mod bare;
#[cfg(target_os = "linux")]
mod calls;
#[cfg(target_os = "linux")]
mod cluster;
#[cfg(target_os = "linux")]
mod copy;
#[cfg(target_os = "linux")]
mod death;
#[cfg(target_os = "linux")]
mod exec;
#[cfg(target_os = "linux")]
mod figures;
#[cfg(target_os = "linux")]
mod fixture;
#[cfg(target_os = "linux")]
mod fleet;
#[cfg(target_os = "linux")]
mod process;
#[cfg(target_os = "linux")]
mod run;
#[cfg(target_os = "linux")]
mod scale;
#[cfg(target_os = "linux")]
mod served;
#[cfg(target_os = "linux")]
mod tenants;

fn main() -> anyhow::Result<()> {
    #[cfg(target_os = "linux")]
    return run::main();
    #[cfg(not(target_os = "linux"))]
    anyhow::bail!("the benchmarks need Linux");
}
