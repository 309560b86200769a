//! Heap allocations per message. This is a separate test binary, because `allocation_counter`
//! replaces the global allocator.

mod pipeline_fixture;

use pipeline_fixture::{PipelineFixture, WINDOW_SIZE};

#[test]
fn pipeline_allocates_twice_per_message() {
    let mut fixture = PipelineFixture::new();
    // The first window includes one-time allocations.
    fixture.run_window(|run_handlers| run_handlers());
    fixture.run_window(|run_handlers| {
        assert_eq!(allocation_counter::measure(run_handlers).count_total, 2 * WINDOW_SIZE);
    });
}
