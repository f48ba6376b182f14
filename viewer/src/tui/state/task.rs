//! Work on another thread, so that input is never kept waiting.

use crossbeam_channel::Receiver;
use gpumemtrace_model::Progress;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Dropping a task cancels it.
pub struct Task<T> {
    result: Receiver<T>,
    progress: Arc<Progress>,
}

impl<T: Send + 'static> Task<T> {
    /// `work` gives `None` only if it was cancelled.
    pub fn spawn(work: impl FnOnce(&Progress) -> Option<T> + Send + 'static) -> Self {
        let (sender, result) = crossbeam_channel::bounded(1);
        let progress = Arc::<Progress>::default();
        let shared = progress.clone();
        std::thread::spawn(move || work(&shared).map(|value| sender.send(value).is_ok()));
        Self { result, progress }
    }

    pub fn wait(&self, patience: Duration) -> Option<T> {
        self.result.recv_timeout(patience).ok()
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// Takes the result, and empties the slot, if the task in it has finished.
    pub fn finish(slot: &mut Option<Self>, patience: Duration) -> Option<T> {
        let value = slot.as_ref()?.wait(patience)?;
        *slot = None;
        Some(value)
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.progress.cancel();
    }
}

/// The answer to the latest question, which is worked out in the background.
pub struct Inquiry<Question, T> {
    question: Option<Question>,
    task: Option<Task<T>>,
    answer: Option<T>,
    /// Until when the answer is waited for, if nobody has yet.
    due: Option<Instant>,
}

impl<Question, T> Default for Inquiry<Question, T> {
    fn default() -> Self {
        Self { question: None, task: None, answer: None, due: None }
    }
}

impl<Question: PartialEq + Clone + Send + 'static, T: Send + 'static> Inquiry<Question, T> {
    /// A quick answer is waited for, so that the screen does not flicker.
    const PATIENCE: Duration = Duration::from_millis(12);

    /// Starts on `question`, unless it is the last one again.
    pub fn begin(
        &mut self,
        question: Option<Question>,
        work: impl FnOnce(Question, &Progress) -> Option<T> + Send + 'static,
    ) {
        if question != self.question {
            self.question.clone_from(&question);
            self.task = question.map(|question| Task::spawn(|progress| work(question, progress)));
            (self.answer, self.due) = (None, Some(Instant::now() + Self::PATIENCE));
        }
    }

    /// Waits for what is left of the patience with a new question.
    pub fn await_briefly(&mut self) {
        if let Some(due) = self.due.take() {
            let left = due.saturating_duration_since(Instant::now());
            self.answer = Task::finish(&mut self.task, left).or(self.answer.take());
        }
    }

    /// Both.
    pub fn ask(
        &mut self,
        question: Option<Question>,
        work: impl FnOnce(Question, &Progress) -> Option<T> + Send + 'static,
    ) {
        self.begin(question, work);
        self.await_briefly();
    }

    /// Whether an answer has just come.
    pub fn poll(&mut self) -> bool {
        Task::finish(&mut self.task, Duration::ZERO).map(|it| self.answer = Some(it)).is_some()
    }

    pub fn is_open(&self) -> bool {
        self.task.is_some()
    }

    pub fn answer(&self) -> Option<&T> {
        self.answer.as_ref()
    }
}
