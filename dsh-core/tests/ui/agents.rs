use dsh_core::prelude::*;

fn loop_by_value(preset: Preset) {
    async fn my_loop(_: Turn) -> Result<()> {
        Ok(())
    }
    let _ = preset.run_loop(my_loop);
}

fn loop_without_result(preset: Preset) {
    async fn my_loop(_: &mut Turn) {}
    let _ = preset.run_loop(my_loop);
}

fn loop_with_another_result(preset: Preset) {
    async fn my_loop(_: &mut Turn) -> std::io::Result<()> {
        Ok(())
    }
    let _ = preset.run_loop(my_loop);
}

struct Customer;

fn value_without_its_trait(agent: Agent) {
    let _ = agent.run("Where is my parcel?").with(Customer);
}

fn main() {}
