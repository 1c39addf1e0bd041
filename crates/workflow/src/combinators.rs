//! Concurrency inside a workflow. Branches are always polled in the same order, as replay needs.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

/// The output of the branch that won a [`select`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Either<L, R> {
    /// The first branch.
    Left(L),
    /// The second branch.
    Right(R),
}

/// Waits for the first of two branches, and drops the other. If both are ready when it is called,
/// `left` wins. Pass `&mut step` for a step that must continue if it loses.
pub async fn select<L: Future, R: Future>(left: L, right: R) -> Either<L::Output, R::Output> {
    let (mut left, mut right) = (pin!(left), pin!(right));
    poll_fn(|context| match left.as_mut().poll(context) {
        Poll::Ready(output) => Poll::Ready(Either::Left(output)),
        Poll::Pending => right.as_mut().poll(context).map(Either::Right),
    })
    .await
}

/// Waits for two branches, and returns both outputs.
pub async fn join<L: Future, R: Future>(left: L, right: R) -> (L::Output, R::Output) {
    let (mut left, mut right) = (pin!(left), pin!(right));
    let (mut left_output, mut right_output) = (None, None);
    poll_fn(|context| {
        let is_left_ready = poll_branch(left.as_mut(), &mut left_output, context);
        let is_right_ready = poll_branch(right.as_mut(), &mut right_output, context);
        let outputs =
            (is_left_ready && is_right_ready).then(|| left_output.take().zip(right_output.take()));
        outputs.flatten().map_or(Poll::Pending, Poll::Ready)
    })
    .await
}

/// Polls `branch` unless it has finished. Returns `true` if `output` is set.
fn poll_branch<F: Future>(
    branch: Pin<&mut F>,
    output: &mut Option<F::Output>,
    context: &mut Context<'_>,
) -> bool {
    if output.is_none()
        && let Poll::Ready(value) = branch.poll(context)
    {
        *output = Some(value);
    }
    output.is_some()
}
